# LiteLLM's config.yaml, with kvscope_hook.py in the same folder. docs/guides/litellm.md explains it.
model_list:
  - model_name: HuggingFaceTB/SmolLM2-135M-Instruct
    litellm_params:
      model: hosted_vllm/HuggingFaceTB/SmolLM2-135M-Instruct
      api_base: os.environ/KVSCOPE_API_BASE
      api_key: set-by-the-hook  # Never the gateway's key.
      cooldown_time: 0          # Or one team's 429 takes the model away from every team.
      input_cost_per_token: 0.000001
      cache_read_input_token_cost: 0.0000001
      output_cost_per_token: 0.000004

litellm_settings:
  callbacks: [kvscope_hook.hook]
