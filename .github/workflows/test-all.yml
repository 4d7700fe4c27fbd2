name: All tests
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  test-all:
    runs-on: ubuntu-latest
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - name: Check out NVIDIA's scripts, which neither the wheel nor the sdist holds
        uses: actions/checkout@v4
        with:
          repository: NVIDIA-NeMo/Megatron-Bridge
          ref: v0.5.1 # as in tests/bridge/requirements.txt
          sparse-checkout: scripts
          path: .tools/checkouts/megatron-bridge
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install promtool
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq prometheus
          promtool --version
      - run: .ci/run test-all
        env:
          PILOTHOUSE_TEST_BRIDGE_SRC: ${{ github.workspace }}/.tools/checkouts/megatron-bridge
