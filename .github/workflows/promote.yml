name: Promote

on:
  workflow_dispatch:
    inputs:
      config:
        description: The config to run. Leave it empty for the demo.
        type: string

permissions:
  contents: read

jobs:
  promote:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: make install
      - name: Promote
        env:
          # Through the environment, so that the input is never read as shell.
          CONFIG: ${{ inputs.config }}
          MLFLOW_TRACKING_URI: ${{ secrets.MLFLOW_TRACKING_URI }}
          MLFLOW_TRACKING_TOKEN: ${{ secrets.MLFLOW_TRACKING_TOKEN }}
          PROMOTION_EVENTS: ${{ secrets.PROMOTION_EVENTS }}
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        run: make promote ARGS="--summary $GITHUB_STEP_SUMMARY"
