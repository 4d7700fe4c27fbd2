# Written by `make fit`. constants.py says what each is. range: low and high, over the estimate.
gpus:
  b200:
    attention: 0.4906
    bf16: 0.4672
    call_s: 0.0001862
    fp4: 0.5
    fp8: 0.6405
  gb200:
    attention: 0.559
    bf16: 0.6412
    call_s: 0.000278
    fp4: 0.588
    fp8: 0.6187
  gb300:
    attention: 0.7193
    bf16: 0.7079
    call_s: 0.000184
    fp4: 0.533
    fp8: 0.7915
  h100:
    attention: 0.7915
    bf16: 0.6958
    call_s: 0.0001973
    fp8: 0.7424
range:
  dense:
  - 0.79
  - 1.265
  moe:
  - 0.68
  - 1.47
  small_moe:
  - 0.566
  - 1.766
releases:
  '24.07': 1.064
  '24.12': 0.9437
  '25.02': 0.9538
  '25.11': 1.044
  '26.02': 1.036
  '26.04': 0.954
  '26.06': 1.022
  '26.08': 1.016
shared:
  all_to_all: 0.5222
  block_scaling: 0.9193
  collective_s: 1.887e-05
  cp_exposed: 0.3797
  dispatcher: 1.109
  dp_exposed: 0.4712
  edge_keys: 220.8
  ep_exposed: 0.5121
  expert_calls: 0.02908
  fp8_attention: 1.298
  hop_s: 1.004e-05
  kernel_s: 6.053e-06
  memory: 0.4868
  network: 0.742
  nvlink: 0.7503
  operands: 0.3738
  pp_exposed: 0.09503
  running_ahead: 5.184
  running_ahead_of_experts: 2.987
  softmax_width: 49.91
  step_s: 0.01656
  stragglers: 0.002934
  tail: 903800.0
  tp_exposed: 0.509
