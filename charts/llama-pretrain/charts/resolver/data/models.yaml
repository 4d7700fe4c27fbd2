# Model architectures. The fields are described on `Model` in pilothouse_pod/spec/run.py; an absent one takes the
# default given there. Parameter counts are computed from the other fields and leave out multi-token-prediction layers,
# and all biases but GPT-OSS's. `layouts` are Megatron-Bridge v0.5.0's pipeline splits, by PP x VP.
# No engine builds a model that has neither a hubRepo nor a preset. Its shape is here for estimates and reports.

# Source: NeMo 2.5.3 nemo/collections/llm/gpt/model/deepseek.py
deepseek_v2: {
  layers: 60, hidden: 5120, ffn: 12288, heads: 128, vocab: 102400,
  experts: 160, topk: 6, expertFfn: 1536, sharedExpertFfn: 3072, moeLayers: 59,
  qLoraRank: 1536, kvLoraRank: 512, qkNopeDim: 128, qkRopeDim: 64, vHeadDim: 128,
  totalParams: 235741434880, activeParams: 21375800320,
  family: deepseek}
deepseek_v3: {
  layers: 61, hidden: 7168, ffn: 18432, heads: 128, vocab: 129280,
  experts: 256, topk: 8, expertFfn: 2048, sharedExpertFfn: 2048, moeLayers: 58,
  qLoraRank: 1536, kvLoraRank: 512, qkNopeDim: 128, qkRopeDim: 64, vHeadDim: 128,
  totalParams: 671026404352, activeParams: 37552282624,
  family: deepseek, hubRepo: deepseek-ai/DeepSeek-V3, mtpLayers: 1,
  layouts: {"4": "Et*16|t*16|t*16|t*13mL", "8": "Et*8|(t*8|)*6t*5mL", "16": "Et*4|(t*4|)*14tmL"}}

# Source: NeMo 2.7.3 nemo/collections/llm/gpt/model/base.py
gpt3_175b: {
  layers: 96, hidden: 12288, ffn: 49152, heads: 96, kvGroups: 96, headDim: 128, vocab: 51200, gatedMlp: false, tiedEmbeddings: true,
  totalParams: 174602858496, activeParams: 174602858496,
  family: gpt3}
gpt3_5b: {
  layers: 24, hidden: 4096, ffn: 16384, heads: 32, kvGroups: 32, headDim: 128, vocab: 51200, gatedMlp: false, tiedEmbeddings: true,
  totalParams: 5041754112, activeParams: 5041754112,
  family: gpt3}

# Source: NeMo 2.7.3 nemo/collections/llm/gpt/model/gpt_oss.py
gpt_oss_120b: {
  layers: 36, hidden: 2880, ffn: 2880, heads: 64, kvGroups: 8, headDim: 64, vocab: 201088,
  experts: 128, topk: 4, expertFfn: 2880, moeLayers: 36,
  totalParams: 116829156672, activeParams: 5711982912,
  family: gpt_oss, hubRepo: openai/gpt-oss-120b, linearBiases: true, window: 128, windowLayers: 18}

# Source: Megatron-Bridge v0.5.0 recipes/gpt_oss/gpt_oss.py
gpt_oss_20b: {
  layers: 24, hidden: 2880, ffn: 2880, heads: 64, kvGroups: 8, headDim: 64, vocab: 201088,
  experts: 32, topk: 4, expertFfn: 2880, moeLayers: 24,
  totalParams: 20914757184, activeParams: 4187440704,
  family: gpt_oss, hubRepo: openai/gpt-oss-20b, linearBiases: true, window: 128, windowLayers: 12}

# Source: Megatron-Bridge v0.3.0 models/kimi/kimi_provider.py
kimi_k2: {
  layers: 61, hidden: 7168, ffn: 18432, heads: 64, vocab: 163840,
  experts: 384, topk: 8, expertFfn: 2048, sharedExpertFfn: 2048, moeLayers: 60,
  qLoraRank: 1536, kvLoraRank: 512, qkNopeDim: 128, qkRopeDim: 64, vHeadDim: 128,
  totalParams: 1026408209408, activeParams: 32861477888,
  family: kimi, hubRepo: moonshotai/Kimi-K2-Instruct, optimizer: muon,
  layouts: {"4": "Et*16|t*16|t*16|t*13L", "8": "Et*8|(t*8|)*6t*5L", "16": "Et*4|(t*4|)*14tL"}}

# Source: NeMo 2.5.3 nemo/collections/llm/gpt/model/llama.py
llama31_405b: {
  layers: 126, hidden: 16384, ffn: 53248, heads: 128, kvGroups: 8, headDim: 128, vocab: 128256,
  totalParams: 405853388800, activeParams: 405853388800,
  family: llama, hubRepo: meta-llama/Meta-Llama-3.1-405B, maxPositions: 131072, ropeScaling: 8, extraSlots: 2}

# Source: NeMo 2.5.3 nemo/collections/llm/gpt/model/llama.py
llama3_70b: {
  layers: 80, hidden: 8192, ffn: 28672, heads: 64, kvGroups: 8, headDim: 128, vocab: 128256,
  totalParams: 70553706496, activeParams: 70553706496,
  family: llama, hubRepo: meta-llama/Meta-Llama-3-70B, maxPositions: 8192}

# Source: NeMo 2.5.3 nemo/collections/llm/gpt/model/llama.py
llama3_8b: {
  layers: 32, hidden: 4096, ffn: 14336, heads: 32, kvGroups: 8, headDim: 128, vocab: 128256,
  totalParams: 8030261248, activeParams: 8030261248,
  family: llama, hubRepo: meta-llama/Meta-Llama-3-8B, maxPositions: 8192}

# Source: NeMo 2.5.3 nemo/collections/llm/gpt/model/llama.py
llama4_maverick_e128: {
  layers: 48, hidden: 5120, ffn: 16384, heads: 40, kvGroups: 8, headDim: 128, vocab: 202048,
  experts: 128, topk: 1, expertFfn: 8192, sharedExpertFfn: 8192, moeLayers: 24,
  totalParams: 400711848960, activeParams: 17184691200,
  family: llama4, hubRepo: meta-llama/Llama-4-Maverick-17B-128E-Instruct}

# Source: NeMo 2.5.3 nemo/collections/llm/gpt/model/llama.py
llama4_scout_e16: {
  layers: 48, hidden: 5120, ffn: 16384, heads: 40, kvGroups: 8, headDim: 128, vocab: 202048,
  experts: 16, topk: 1, expertFfn: 8192, sharedExpertFfn: 8192, moeLayers: 48,
  totalParams: 107769861120, activeParams: 17172894720,
  family: llama4, hubRepo: meta-llama/Llama-4-Scout-17B-16E-Instruct}

# Source: NeMo 2.7.3 nemo/collections/llm/gpt/model/mixtral.py
mixtral_8x22b: {
  layers: 56, hidden: 6144, ffn: 16384, heads: 48, kvGroups: 8, headDim: 128, vocab: 32000,
  experts: 8, topk: 2, expertFfn: 16384, moeLayers: 56,
  totalParams: 140620634112, activeParams: 39152031744,
  family: mixtral, hubRepo: mistralai/Mixtral-8x22B-v0.1}

# Source: NeMo 2.7.3 nemo/collections/llm/gpt/model/mixtral.py
mixtral_8x7b: {
  layers: 32, hidden: 4096, ffn: 14336, heads: 32, kvGroups: 8, headDim: 128, vocab: 32000,
  experts: 8, topk: 2, expertFfn: 14336, moeLayers: 32,
  totalParams: 46702792704, activeParams: 12879925248,
  family: mixtral, hubRepo: mistralai/Mixtral-8x7B-v0.1}

# Source: Megatron-Bridge v0.3.0 models/deepseek/deepseek_provider.py
moonlight_16b: {
  layers: 27, hidden: 2048, ffn: 11264, heads: 16, vocab: 163840,
  experts: 64, topk: 6, expertFfn: 1408, sharedExpertFfn: 2816, moeLayers: 26,
  kvLoraRank: 512, qkNopeDim: 128, qkRopeDim: 64, vHeadDim: 128,
  totalParams: 15960108544, activeParams: 2914774528,
  family: deepseek}

# Source: NeMo 2.7.3 nemo/collections/llm/gpt/model/nemotron.py
nemotron4_15b: {
  layers: 32, hidden: 6144, ffn: 24576, heads: 48, kvGroups: 8, headDim: 128, vocab: 256000, gatedMlp: false,
  totalParams: 15628376064, activeParams: 15628376064,
  family: nemotron}
nemotron4_340b: {
  layers: 96, hidden: 18432, ffn: 73728, heads: 96, kvGroups: 8, headDim: 192, vocab: 256000, gatedMlp: false,
  totalParams: 341025638400, activeParams: 341025638400,
  family: nemotron}

# Source: the model's config.json
qwen2_57b_a14b: {
  layers: 28, hidden: 3584, ffn: 18944, heads: 28, kvGroups: 4, headDim: 128, vocab: 151936,
  experts: 64, topk: 8, expertFfn: 2560, sharedExpertFfn: 20480, moeLayers: 28,
  totalParams: 57408429568, activeParams: 14249041408,
  family: qwen2}

# Source: NeMo 2.5.3 nemo/collections/llm/gpt/model/qwen3.py
qwen3_235b_a22b: {
  layers: 94, hidden: 4096, ffn: 12288, heads: 64, kvGroups: 4, headDim: 128, vocab: 151936,
  experts: 128, topk: 8, expertFfn: 1536, moeLayers: 94,
  totalParams: 235093634560, activeParams: 22190763520,
  family: qwen, hubRepo: Qwen/Qwen3-235B-A22B, extraSlots: 2}

# Source: NeMo 2.5.3 nemo/collections/llm/gpt/model/qwen3.py
qwen3_30b_a3b: {
  layers: 48, hidden: 2048, ffn: 6144, heads: 32, kvGroups: 4, headDim: 128, vocab: 151936,
  experts: 128, topk: 8, expertFfn: 768, moeLayers: 48,
  totalParams: 30532122624, activeParams: 3353032704,
  family: qwen, hubRepo: Qwen/Qwen3-30B-A3B}

# Source: the model's config.json; parameter counts as published, rounded
qwen3_next_80b_a3b: {
  layers: 48, hidden: 2048, ffn: 5120, heads: 16, kvGroups: 2, headDim: 256, vocab: 151936,
  experts: 512, topk: 10, expertFfn: 512, sharedExpertFfn: 512, moeLayers: 48,
  totalParams: 80000000000, activeParams: 3000000000,
  family: qwen, hubRepo: Qwen/Qwen3-Next-80B-A3B-Instruct, mtpLayers: 1, gpuOnly: true,
  attentionInterval: 4, linearHeads: 32, linearHeadDim: 128, linearGroups: 16, linearKeyDim: 128, convWidth: 4}

# Source: pilothouse_pod/engines/smoke
tiny_llama: {
  layers: 4, hidden: 64, ffn: 128, heads: 8, kvGroups: 4, headDim: 8, vocab: 256,
  totalParams: 180800, activeParams: 180800,
  family: llama}
