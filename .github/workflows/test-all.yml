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
          ref: v0.5.1 # as in launcher/pilothouse/local/bridge-requirements.txt
          sparse-checkout: scripts
          path: .tools/checkouts/megatron-bridge
      - uses: actions/checkout@v4
        with:
          repository: kubernetes-sigs/jobset
          ref: v0.12.0
          sparse-checkout: config/components/crd/bases
          path: .tools/checkouts/jobset
      - uses: actions/checkout@v4
        with:
          repository: kubernetes-sigs/kueue
          ref: v0.19.2
          sparse-checkout: config/components/crd/bases
          path: .tools/checkouts/kueue
      - uses: actions/checkout@v4
        with:
          repository: NVIDIA/k8s-dra-driver-gpu
          ref: v25.12.0
          sparse-checkout: deployments/helm/nvidia-dra-driver-gpu/crds
          path: .tools/checkouts/dra-driver
      - uses: actions/checkout@v4
        with:
          repository: AI-Hypercomputer/gpu-recipes
          ref: 2e1fd5efbf1af9c08f8ac50b9d7fef2cfa675b68
          sparse-checkout: training
          path: .tools/checkouts/gpu-recipes
      - uses: actions/checkout@v4
        with:
          repository: NVIDIA/Megatron-LM
          ref: d44a0bb8bfe4f1d20e2d6e7e3636c55867685476
          sparse-checkout: tests/functional_tests/jet_recipes
          path: .tools/checkouts/megatron-lm
      - run: .ci/collect-upstream .tools/checkouts .tools/upstream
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
          PILOTHOUSE_TEST_DATA: ${{ github.workspace }}/.tools/upstream
          PILOTHOUSE_TEST_BRIDGE_SRC: ${{ github.workspace }}/.tools/checkouts/megatron-bridge
