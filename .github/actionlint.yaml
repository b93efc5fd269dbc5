# actionlint 1.7.12 does not know GitHub's `uses: $/path`, which names a file of the workflow's own repository.
paths:
  .github/workflows/*.yml:
    ignore:
      - '"\$/\.github/[^"]+" (in invalid format|at "uses" is not following the format)'
