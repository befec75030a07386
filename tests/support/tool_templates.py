"""Templates that write tool calls in the styles of well-known families."""


def _template(calls):
    return (
        "{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}"
        "{% for m in messages %}<|{{ m.role if m.role != 'tool' else 'system' }}|>{{ m.content }}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}<|end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|reply|>{% endif %}"
    )


NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
EACH, END = "{% for c in m.tool_calls %}", "{% endfor %}"

# As Qwen: each call in tags, whose opening one is an added token.
TAGGED = _template(
    f'{EACH}{{{{ "\\n" if not loop.first }}}}<call>\n'
    f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}\n</call>{END}'
)
# As Llama 3: bare JSON, and one call at a time.
BARE = _template(
    "{% if m.tool_calls[1:] %}{{ raise_exception('one call') }}{% endif %}"
    f'{EACH}{{"name": "{NAME}", "parameters": {ARGUMENTS}}}{END}'
)
# As Mistral: a control token, and then a list.
LISTED = _template(
    f'<|system|> [{EACH}{{{{ ", " if not loop.first }}}}'
    f'{{"name": "{NAME}", "arguments": {ARGUMENTS}, "id": "{{{{ c.id }}}}"}}{END}]'
)
# As Qwen3-Coder: arguments that are not JSON.
MARKED_UP = _template(
    f"{EACH}<function={NAME}>"
    f"{{% for k, v in c.function.arguments.items() %}}<{{{{ k }}}}>{{{{ v }}}}{END}{END}"
)
