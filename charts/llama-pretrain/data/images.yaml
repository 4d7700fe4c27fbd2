# What Megatron-Bridge builds from a config.json in NVIDIA's images: the classes, less ForCausalLM, that each release adds.
# Source: AutoBridge.list_supported_models() of v0.5.0, v0.5.1 and v0.6.0. Mixtral's bridge is ours.
classes:
  "26.06": BailingMoeV2 DeciLM DeepseekV2 DeepseekV3 DeepseekV4 Ernie4_5_Moe FalconH1 Gemma Gemma2 Gemma3 Gemma4 Glm4Moe
    Glm4MoeLite GlmMoeDsa GptOss KimiK2 Llama MiMo MiMoV2Flash MiniMaxM2 Mistral Mixtral Nemotron NemotronH Olmoe Qwen2 Qwen3
    Qwen3Moe Qwen3Next Qwen3_5 Qwen3_5Moe SarvamMLA SarvamMoE Step3p5
  "26.08": Exaone4 ExaoneMoE ExaoneMoe HYV3
# The quantisation that a class's import undoes. Any other's would take the stored numbers without their scales.
unquantised: {DeepseekV3: fp8, DeepseekV4: fp8, MiMoV2Flash: fp8, MiniMaxM2: fp8, GptOss: mxfp4}
