"""Chat templates in the options of well-known models, written for these tests.

Each marks its answers for transformers. Their special tokens are ones that the test tokenizer has.
"""

import re


def _template(text):
    return re.sub(r"\n *", "", text).replace("⏎", "{{ '\\n' }}")


_CALLS = "{% for c in m.tool_calls %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}"

CHATML = _template("""
    {% if tools %}<|im_start|>system⏎{{ tools | tojson }}<|im_end|>⏎{% endif %}
    {% for m in messages %}<|im_start|>{{ m.role }}⏎
        {% if m.role == 'assistant' %}{% generation %}{{ m.content }}CALLS<|im_end|>{% endgeneration %}
        {% else %}{{ m.content }}<|im_end|>{% endif %}⏎
    {% endfor %}
    {% if add_generation_prompt %}<|im_start|>assistant⏎{% endif %}
""").replace("CALLS", _CALLS)

# It begins with its own first token, and trims what is said.
LLAMA3 = _template("""
    <|endoftext|>
    {% for m in messages %}<reponame>{{ m.role }}<filename>⏎⏎
        {% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}CALLS<|im_end|>{% endgeneration %}
        {% else %}{{ m.content | trim }}<|im_end|>{% endif %}
    {% endfor %}
    {% if add_generation_prompt %}<reponame>assistant<filename>⏎⏎{% endif %}
""").replace("CALLS", _CALLS)

# It has no generation prompt, insists on taking turns, and moves the system message to the end.
MISTRAL = _template("""
    {% set rest = messages[1:] if messages[0].role == 'system' else messages %}<|endoftext|>
    {% for m in rest %}
        {% if (m.role == 'assistant') != (loop.index is even) %}{{ raise_exception('roles must alternate') }}{% endif %}
        {% if m.role == 'assistant' %}{% generation %} {{ m.content | trim }}CALLS<|im_end|>{% endgeneration %}
        {% else %}[INST] {% if loop.last and rest != messages %}{{ messages[0].content }}⏎⏎{% endif %}
            {{ m.content }}[/INST]
        {% endif %}
    {% endfor %}
""").replace("CALLS", _CALLS)

# Only the last answer keeps its reasoning, and it has the tags even without any.
QWEN3 = _template("""
    {% for m in messages %}<|im_start|>{{ m.role }}⏎
        {% if m.role == 'assistant' %}{% generation %}
            {% if loop.last %}<think>⏎{{ m.reasoning_content }}⏎</think>⏎⏎{% endif %}
            {{ m.content.split('</think>')[-1] }}CALLS<|im_end|>
        {% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}⏎
    {% endfor %}
    {% if add_generation_prompt %}<|im_start|>assistant⏎{% endif %}
""").replace("CALLS", _CALLS)

# The last answer ends in another token, and a tool's result names the call before it.
GPT_OSS = _template("""
    {% for m in messages %}<|im_start|>
        {% if m.role == 'assistant' %}assistant{% generation %}
            {% if m.tool_calls %} to=CALLS<gh_stars>
            {% elif loop.last and not add_generation_prompt %}
                {% if m.thinking %}<reponame>analysis<filename>{{ m.thinking }}<|im_end|>{% endif %}
                <reponame>final<filename>{{ m.content }}<|endoftext|>
            {% else %}<reponame>final<filename>{{ m.content }}<|im_end|>{% endif %}
        {% endgeneration %}
        {% elif m.role == 'tool' %}{{ loop.previtem.tool_calls[0].function.name }}<filename>{{ m.content }}<|im_end|>
        {% else %}{{ m.role }}<filename>{{ m.content }}<|im_end|>{% endif %}
    {% endfor %}
    {% if add_generation_prompt %}<|im_start|>assistant{% endif %}
""").replace("CALLS", _CALLS)

# It takes a call's arguments only as text.
DEEPSEEK = CHATML.replace("c.function.arguments | tojson", "'' + c.function.arguments")

# It cuts the reasoning from every answer, and its prompt opens the reasoning.
R1 = _template("""
    {% for m in messages %}
        {% if m.role == 'assistant' %}<filename>{{ m.content.split('</think>')[-1] }}<|im_end|>
        {% else %}<reponame>{{ m.content }}{% endif %}
    {% endfor %}
    {% if add_generation_prompt %}<filename><think>⏎{% endif %}
""")

# No token ends a turn: the next one's opening does.
GLM = _template("""
    {% for m in messages %}
        {{ {'assistant': '<filename>', 'tool': '<gh_stars>'}.get(m.role, '<reponame>') }}⏎{{ m.content }}CALLS
    {% endfor %}
    {% if add_generation_prompt %}<filename>{% endif %}
""").replace("CALLS", _CALLS)

# Unless it prompts, it ends the text after the last turn's own end.
PHI3 = CHATML.replace("assistant{{ '\\n' }}{% endif %}", "assistant{{ '\\n' }}{% else %}<|endoftext|>{% endif %}")
ONE_CALL = CHATML.replace("c in m.tool_calls", "c in (m.tool_calls or [])[:1]")
NO_SYSTEM = CHATML.replace("m in messages", "m in messages if m.role != 'system'")
NO_RESULTS = CHATML.replace("m in messages", "m in messages if m.role != 'tool'")
NO_TOKENS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}. {% endfor %}{{ 'assistant:' * add_generation_prompt }}"
)

MARKED = {"chatml": CHATML, "llama3": LLAMA3, "mistral": MISTRAL, "qwen3": QWEN3, "gpt-oss": GPT_OSS}


def unmarked(template):
    """As most models ship theirs."""
    return re.sub(r"\{% (end)?generation %\}", "", template)
