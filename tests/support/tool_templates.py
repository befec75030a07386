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
PAIRS = "{% for k, v in c.function.arguments.items() %}"
BARE_VALUE = "{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}"
# As Qwen3-Coder and Qwen3.5: a tag for each argument, in which a string is bare.
MARKED_UP = _template(
    f'{EACH}{{{{ "\\n" if not loop.first }}}}<call>\n<function={NAME}>\n'
    f"{PAIRS}<parameter={{{{ k }}}}>\n{BARE_VALUE}\n</parameter>\n{END}</function>\n</call>{END}"
)
# As GLM-5: nothing marks the end of the name.
KEYED = _template(
    f"{EACH}<call>{NAME}{PAIRS}<key>{{{{ k }}}}</key><value>{BARE_VALUE}</value>{END}</call>{END}"
)
COMMA = '{{ ", " if not loop.first }}'
# As LFM2: a list of calls in Python.
PYTHONIC = _template(
    f"<call>[{EACH}{COMMA}{NAME}({PAIRS}{COMMA}{{{{ k }}}}="
    f"""{{{{ "'%s'" % v if v is string else v | tojson if v is mapping else v }}}}"""
    f"{END}){END}]</call>"
)
# Nothing says where a value ends.
GARBLED = _template(f"{EACH}<function={NAME}>{PAIRS}<{{{{ k }}}}>{{{{ v }}}}{END}{END}")
