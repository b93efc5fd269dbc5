name: testrunner
description: Plan the shards, run one of them, or merge their reports. The project must be checked out.

inputs:
  command:
    description: plan, run or merge
    required: true
  name:
    description: Keeps the artifacts and the cached history of several suites apart
    default: tests
  python-version:
    description: The Python to set up. Empty keeps the one on the PATH
    default: ""
  install:
    description: Shell commands that install the project and what its tests need
    default: ""
  working-directory:
    description: The project's root
    default: .
  args:
    description: Further arguments for plan and run, quoted as in a shell
    default: ""
  shards:
    description: The number of shards
    default: "4"
  target-duration:
    description: For plan. Chooses the number of shards, such as 10m
    default: ""
  shard:
    description: For run. Which shard, from 1
    default: ""
  plan:
    description: For run and merge. The output of the same name from plan
    default: ""
  store:
    description: Shared history, as s3://bucket/prefix. Without this or aws-role, history is kept in the Actions cache
    default: ""
  aws-role:
    description: A role to assume through OIDC. Pull requests from forks go without
    default: ""
  aws-role-seconds:
    description: How long the role's credentials last. It must cover a whole shard, and the role must allow it
    default: "3600"
  aws-region:
    description: The bucket's region
    default: us-east-1

outputs:
  plan:
    description: The plan's id
    value: ${{ steps.plan.outputs.plan }}
  shards:
    description: The number of shards
    value: ${{ steps.plan.outputs.shards }}
  matrix:
    description: JSON for strategy.matrix, with the key `shard`
    value: ${{ steps.plan.outputs.matrix }}

runs:
  using: composite
  steps:
    - if: inputs.python-version != ''
      uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
      with:
        python-version: ${{ inputs.python-version }}

    - name: Install the project
      if: inputs.install != ''
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        INSTALL: ${{ inputs.install }}
      run: bash -eo pipefail -c "$INSTALL"

    - name: Install testrunner, unless the project did
      shell: bash
      run: |
        cd "$GITHUB_ACTION_PATH/../../.."
        python -I -c "import testrunner" 2>/dev/null || python -m pip install --quiet ".[s3]"

    # Forks and Dependabot get no token. Their plan reads a public store, or does without.
    - if: inputs.aws-role != '' && github.secret_source == 'Actions'
      uses: aws-actions/configure-aws-credentials@8df5847569e6427dd6c4fb1cf565c83acfa8afa7 # v6.0.0
      with:
        role-to-assume: ${{ inputs.aws-role }}
        role-duration-seconds: ${{ inputs.aws-role-seconds }}
        aws-region: ${{ inputs.aws-region }}

    # The plan balances by it, a shard starts its recent failures first, and the merge adds to it.
    - id: history
      if: inputs.store == '' && inputs.aws-role == ''
      uses: actions/cache/restore@cdf6c1fa76f9f475f3d7449005a359c84ca0f306 # v5.0.3
      with:
        path: ${{ inputs.working-directory }}/.testrunner/history
        key: testrunner-${{ inputs.name }}-run-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: testrunner-${{ inputs.name }}-run-

    - id: plan
      name: Plan
      if: inputs.command == 'plan'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        ARGS: ${{ inputs.args }}
        SHARDS: ${{ inputs.shards }}
        TARGET: ${{ inputs.target-duration }}
        STORE: ${{ inputs.store || (steps.history.outputs.cache-matched-key && '.testrunner/history') || '' }}
      run: |
        if [ -n "$TARGET" ]; then size="--target-duration=$TARGET"; else size="--shards=$SHARDS"; fi
        python "$GITHUB_ACTION_PATH/with_args.py" plan "$size" ${STORE:+"--store=$STORE"} \
          --output "$RUNNER_TEMP/testrunner/plan.json"

    - if: inputs.command == 'plan'
      uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
      with:
        name: ${{ inputs.name }}-${{ steps.plan.outputs.plan }}-plan
        path: ${{ runner.temp }}/testrunner/plan.json
        overwrite: true

    - if: inputs.command == 'run'
      uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
      with:
        name: ${{ inputs.name }}-${{ inputs.plan }}-plan
        path: ${{ runner.temp }}/testrunner

    - name: Run the shard
      if: inputs.command == 'run'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        ARGS: ${{ inputs.args }}
        SHARD: ${{ inputs.shard }}
        SHARDS: ${{ inputs.shards }}
        STORE: ${{ inputs.store }}
      # The merge annotates and summarizes, so that each failure shows once.
      run: |
        token=$(python -c 'import secrets; print(secrets.token_hex())')
        echo "::stop-commands::$token"
        trap 'echo "::$token::"' EXIT
        GITHUB_STEP_SUMMARY="" python "$GITHUB_ACTION_PATH/with_args.py" ${STORE:+"--store=$STORE"} \
          --plan "$RUNNER_TEMP/testrunner/plan.json" --shard "$SHARD" "$SHARDS" \
          --report-dir "$RUNNER_TEMP/testrunner/report"

    # A rerun overwrites the report of the attempt before it.
    - if: always() && inputs.command == 'run'
      uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
      with:
        name: ${{ inputs.name }}-${{ inputs.plan }}-shard-${{ inputs.shard }}
        path: ${{ runner.temp }}/testrunner/report
        include-hidden-files: true
        overwrite: true

    - if: inputs.command == 'merge'
      uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
      with:
        pattern: ${{ inputs.name }}-${{ inputs.plan }}-shard-*
        path: ${{ runner.temp }}/testrunner/shards

    - name: Merge
      if: inputs.command == 'merge'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      run: python -m testrunner merge "$RUNNER_TEMP/testrunner/shards" --report-dir "$RUNNER_TEMP/testrunner/merged"

    - if: always() && inputs.command == 'merge'
      uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
      with:
        name: ${{ inputs.name }}-report
        path: ${{ runner.temp }}/testrunner/merged
        overwrite: true

    # Every branch and fork can read the default branch's cache, and none of them can write to it.
    - if: >-
        always() && inputs.command == 'merge' && steps.history.outcome == 'success' &&
        github.event_name == 'push' && github.ref_name == github.event.repository.default_branch
      uses: actions/cache/save@cdf6c1fa76f9f475f3d7449005a359c84ca0f306 # v5.0.3
      with:
        path: ${{ inputs.working-directory }}/.testrunner/history
        key: ${{ steps.history.outputs.cache-primary-key }}
