"""Short chat templates that keep each family's layout, and the ways in which it can mislead.

Templates of text models add `content` to a string, so they fail on a list of parts.
"""


def _content(image, text="part.text"):
    """Define `content(message)`, for a string or a list of parts."""
    return (
        "{% macro content(m) %}{% if m.content is string %}"
        "{% set part = {'text': m.content} %}{{ " + text + " }}"
        "{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}{{ '" + image + "' }}{% else %}{{ " + text + " }}{% endif %}"
        "{% endfor %}{% endif %}{% endmacro %}"
    )


def _opening(text):
    return "{% if add_generation_prompt %}{{ '" + text + "' }}{% endif %}"


_DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}"
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
)
_CHATML_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ content(m) }}<|im_end|>\n{% endfor %}"
)
_CHATML_OPENING = _opening("<|im_start|>assistant\n")
_CALLS = "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
_QWEN_CONTENT = _content("<|vision_start|><|image_pad|><|vision_end|>")

# Writes the BOS that its tokenizer also adds, trims content, and takes any role.
LLAMA = (
    "{{ bos_token }}{% macro content(m) %}{{ ('' + m.content) | trim }}{% endmacro %}"
    + _DEFAULT_SYSTEM
    + _CHATML_TURNS
    + _CHATML_OPENING
)

QWEN2_5_VL = _QWEN_CONTENT + _DEFAULT_SYSTEM + _CHATML_TURNS + _CHATML_OPENING

INTERNVL3 = _content("<IMG_CONTEXT>\n") + _CHATML_TURNS + _CHATML_OPENING

# Drops string content and moves images to the front. A finished assistant turn has a space
# after the role, which the generation prompt lacks.
LLAVA_ONEVISION = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + ' ' }}"
    "{% for part in m.content if part.type == 'image' %}<image>{% endfor %}"
    "{% for part in m.content if part.type == 'text' %}{{ '\n' + part.text }}{% endfor %}"
    "<|im_end|>{% endfor %}" + _CHATML_OPENING
)

# Drops string content. The generation prompt stops before the space that starts an answer.
SMOLVLM = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}"
    "{{ ':' if m.content[0].type == 'image' else ': ' }}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}"
    "{% endfor %}<end_of_utterance>\n{% endfor %}" + _opening("Assistant:")
)

# Opens a thinking block by default. Assistant turns after the last question get an empty one,
# and earlier ones get none. Tool results become user turns.
QWEN3_5 = _QWEN_CONTENT + (
    "{% set last = namespace(question=none) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}{% endfor %}"
    "{% if last.question is none %}{{ raise_exception('There is no user turn.') }}{% endif %}"
    "{% for m in messages %}{% set text = content(m) | trim %}"
    "{% if m.role == 'system' and not loop.first %}"
    "{{ raise_exception('The system turn must come first.') }}"
    "{% elif m.role == 'tool' %}<|im_start|>user\n<tool_response>\n{{ text }}\n</tool_response>"
    "{% elif m.role == 'assistant' %}<|im_start|>assistant\n"
    "{% if loop.index > last.question %}<think>\n\n</think>\n\n{% endif %}"
    "{{ text.split('</think>')[-1] | trim }}"
    + _CALLS
    + "{% else %}<|im_start|>{{ m.role }}\n{{ text }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}{{ '\n</think>\n\n' }}{% endif %}{% endif %}"
)

# The generation prompt stops before the channel header. The system turn carries today's date,
# the user's system prompt becomes a developer turn, and a tool result needs a tool call.
GPT_OSS = (
    "<|start|>system<|message|>Date: {{ strftime_now('%Y-%m-%d') }}\n"
    "Reasoning: {{ reasoning_effort | default('medium') }}<|end|>"
    "{% set call = namespace(name=none) %}{% for m in messages %}"
    "{% if m.role == 'system' and loop.first %}"
    "<|start|>developer<|message|>{{ '# Instructions\n\n' + m.content }}\n\n<|end|>"
    "{% elif m.role == 'user' %}<|start|>user<|message|>{{ '' + m.content }}<|end|>"
    "{% elif m.tool_calls %}{% set function = m.tool_calls[0].function %}"
    "{% set call.name = function.name %}<|start|>assistant to=functions.{{ call.name }}"
    "<|channel|>commentary json<|message|>{{ function.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}"
    "<|start|>assistant<|channel|>final<|message|>{{ '' + m.content }}"
    "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}"
    "{% elif m.role == 'tool' %}{% if call.name is none %}"
    "{{ raise_exception('A tool result needs an earlier tool call.') }}{% endif %}"
    "<|start|>functions.{{ call.name }} to=assistant<|channel|>commentary<|message|>"
    "{{ m.content | tojson }}<|end|>{% endif %}{% endfor %}" + _opening("<|start|>assistant")
)

# Role headers are plain text, the BOS is also the EOS, and other roles are dropped in silence.
OLMO2 = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role in ['system', 'user'] %}{{ '<|' + m.role + '|>\n' + m.content + '\n' }}"
    "{% elif m.role == 'assistant' %}{{ '<|assistant|>\n' + m.content + eos_token }}"
    "{{ '' if loop.last else '\n' }}{% endif %}{% endfor %}" + _opening("<|assistant|>\n")
)

# Renames the tool role, and ends a last assistant turn with another token than earlier ones.
OLMO3 = (
    _DEFAULT_SYSTEM + "{% for m in messages %}"
    "<|im_start|>{{ 'environment' if m.role == 'tool' else m.role }}{{ '\n' + m.content }}"
    + _CALLS
    + "{{ eos_token if loop.last and m.role == 'assistant' else '<|im_end|>\n' }}"
    "{% endfor %}" + _CHATML_OPENING
)

# Writes the BOS that its tokenizer also adds, and trims each part. The generation prompt holds
# an empty thought, which finished turns lack. A tool result without a tool call is dropped.
GEMMA4 = _content("<|image|>", "part.text | trim") + (
    "{{ bos_token }}{% set system = messages[0].role == 'system' %}"
    "{% if system or enable_thinking %}<|turn>system\n{{ '<|think|>\n' if enable_thinking }}"
    "{{ content(messages[0]) if system }}<turn|>\n{% endif %}"
    "{% for m in messages[system | int:] %}{% if m.role != 'tool' %}"
    "<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ content(m) }}"
    + _CALLS
    + "<turn|>\n"
    "{% elif loop.previtem and loop.previtem.tool_calls %}"
    "<|tool_response>{{ content(m) }}<tool_response|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|turn>model\n"
    "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}{% endif %}"
)

GRANITE = (
    "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ '' + m.content }}"
    "<|end_of_text|>\n{% endfor %}" + _opening("<|start_of_role|>assistant<|end_of_role|>")
)

QWEN3_VL = _QWEN_CONTENT + _CHATML_TURNS + _CHATML_OPENING

# Folds the system prompt into the first user turn, and refuses turns that do not alternate.
GEMMA3 = _content("<start_of_image>", "part.text | trim") + (
    "{{ bos_token }}{% set system = messages[0].role == 'system' %}"
    "{% for m in messages[system | int:] %}{% if (m.role == 'user') != (loop.index is odd) %}"
    "{{ raise_exception('User and assistant turns must alternate.') }}{% endif %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ content(messages[0]) + '\n\n' if system and loop.first }}{{ content(m) }}<end_of_turn>\n"
    "{% endfor %}" + _opening("<start_of_turn>model\n")
)

# Ends with the EOS unless a generation prompt is asked for, and drops other roles in silence.
PHI3 = (
    "{% for m in messages if m.role in ['system', 'user', 'assistant'] %}"
    "{{ '<|' + m.role + '|>\n' + m.content }}<|end|>\n{% endfor %}"
    "{{ '<|assistant|>\n' if add_generation_prompt else eos_token }}"
)

LFM2 = (
    "{{ bos_token }}{% macro content(m) %}{{ '' + m.content }}{% endmacro %}"
    + _CHATML_TURNS
    + _CHATML_OPENING
)
