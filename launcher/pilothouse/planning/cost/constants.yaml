# Written by `make fit`. constants.py says what each is. range: low and high, over the estimate.
gpus:
  b200:
    attention: 0.4907
    bf16: 0.4672
    call_s: 0.0001863
    fp4: 0.5
    fp8: 0.6418
  gb200:
    attention: 0.5588
    bf16: 0.6418
    call_s: 0.0002782
    fp4: 0.5888
    fp8: 0.619
  gb300:
    attention: 0.7195
    bf16: 0.7078
    call_s: 0.0001841
    fp4: 0.5333
    fp8: 0.7914
  h100:
    attention: 0.7904
    bf16: 0.6959
    call_s: 0.0001973
    fp8: 0.7433
range:
  dense:
  - 0.875
  - 1.1
  moe:
  - 0.778
  - 1.169
releases:
  '24.07': 1.064
  '24.12': 0.9442
  '25.02': 0.9544
  '25.11': 1.044
  '26.02': 1.036
  '26.04': 0.954
  '26.06': 1.022
  '26.08': 1.016
shared:
  all_to_all: 0.5221
  block_scaling: 0.9192
  collective_s: 1.888e-05
  cp_exposed: 0.3801
  dispatcher: 1.11
  dp_exposed: 0.469
  edge_keys: 221.1
  ep_exposed: 0.5129
  expert_calls: 0.02907
  fp8_attention: 1.299
  hop_s: 1.005e-05
  kernel_s: 6.048e-06
  memory: 0.4868
  network: 0.7424
  nvlink: 0.7501
  operands: 0.3727
  pp_exposed: 0.09448
  running_ahead: 5.19
  running_ahead_of_experts: 2.986
  softmax_width: 50.01
  step_s: 0.01655
  stragglers: 0.002932
  tail: 903700.0
  tp_exposed: 0.5073
