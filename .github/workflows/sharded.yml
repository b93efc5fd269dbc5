# Plans the shards, runs them and merges their reports. docs/ci.md shows how to call it.
name: Sharded tests

on:
  workflow_call:
    inputs:
      install:
        description: Shell commands that install the project and what its tests need
        type: string
        default: pip install -e .
      shards:
        description: The number of shards
        type: number
        default: 4
      target-duration:
        description: Chooses the number of shards instead, such as 10m
        type: string
        default: ""
      args:
        description: Further arguments for testrunner, quoted as in a shell
        type: string
        default: ""
      python-version:
        type: string
        default: "3.15"
      runs-on:
        type: string
        default: ubuntu-latest
      working-directory:
        description: The project's root
        type: string
        default: .
      fetch-depth:
        description: 0 fetches all commits, which --changed-since needs
        type: number
        default: 1
      name:
        description: Keeps several calls with the same runner and Python apart
        type: string
        default: tests
      store:
        description: Shared history, as s3://bucket/prefix. Without this or aws-role, history is kept in the Actions cache
        type: string
        default: ""
      aws-role:
        description: A role to assume through OIDC. The caller must grant id-token write
        type: string
        default: ""
      aws-role-seconds:
        description: How long the role's credentials last. It must cover a whole shard, and the role must allow it
        type: number
        default: 3600
      aws-region:
        type: string
        default: us-east-1

env:
  SUITE: ${{ inputs.name }}-${{ inputs.runs-on }}-${{ inputs.python-version }}

jobs:
  plan:
    runs-on: ${{ inputs.runs-on }}
    outputs:
      plan: ${{ steps.plan.outputs.plan }}
      shards: ${{ steps.plan.outputs.shards }}
      matrix: ${{ steps.plan.outputs.matrix }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: ${{ inputs.fetch-depth }}
          persist-credentials: false
      - id: plan
        uses: $/.github/actions/testrunner
        with:
          command: plan
          name: ${{ env.SUITE }}
          shards: ${{ inputs.shards }}
          target-duration: ${{ inputs.target-duration }}
          args: ${{ inputs.args }}
          install: ${{ inputs.install }}
          python-version: ${{ inputs.python-version }}
          working-directory: ${{ inputs.working-directory }}
          store: ${{ inputs.store }}
          aws-role: ${{ inputs.aws-role }}
          aws-region: ${{ inputs.aws-region }}

  shard:
    needs: plan
    runs-on: ${{ inputs.runs-on }}
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: ${{ inputs.fetch-depth }}
          persist-credentials: false
      - uses: $/.github/actions/testrunner
        with:
          command: run
          name: ${{ env.SUITE }}
          plan: ${{ needs.plan.outputs.plan }}
          shard: ${{ matrix.shard }}
          shards: ${{ needs.plan.outputs.shards }}
          args: ${{ inputs.args }}
          install: ${{ inputs.install }}
          python-version: ${{ inputs.python-version }}
          working-directory: ${{ inputs.working-directory }}
          store: ${{ inputs.store }}
          aws-role: ${{ inputs.aws-role }}
          aws-role-seconds: ${{ inputs.aws-role-seconds }}
          aws-region: ${{ inputs.aws-region }}

  # Require this job in branch protection. It always runs, because GitHub counts a skipped check as passing.
  merge:
    needs: [plan, shard]
    if: always()
    runs-on: ${{ inputs.runs-on }}
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: $/.github/actions/testrunner
        with:
          command: merge
          name: ${{ env.SUITE }}
          plan: ${{ needs.plan.outputs.plan }}
          install: ${{ inputs.install }} # coverage.py loads the project's plugins to write its reports
          python-version: ${{ inputs.python-version }}
          working-directory: ${{ inputs.working-directory }}
          store: ${{ inputs.store }}
      # A rerun that dies before its upload leaves the earlier attempt's report in place.
      - name: Require that every job succeeded
        if: always() && needs.shard.result != 'success'
        run: |
          echo "The plan or a shard failed or was cancelled. See their logs."
          exit 1
