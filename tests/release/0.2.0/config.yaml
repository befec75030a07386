version: 1
api-key: ["shop:k"]
requests_per_minute: ["shop:600"]
response_cache_mb: 16
kv_cache_mb: 8
early_stop: {repetition: true}
models:
  - model: ./base
    name: tuned
    adapter: ./tuned
    aliases: [gpt-4o-mini]
    fallback: pruned
  - model: ./pruned
    name: pruned
    quantization: 8bit
    system_prompt: Be brief.
    lazy: true
  - model: large
    fallback: tuned
    max_context: 4096
    upstreams:
      - url: http://127.0.0.1:1
        model: theirs
