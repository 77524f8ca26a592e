"""Tiny text sides that speak a real tool syntax."""

from tests.support.tiny_text import write_text_side

INFILL_MARKERS = ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>")

# Like Qwen3-Coder's: it shows tools and calls, and allows no system message but the first.
_QWEN3_XML = """\
{% if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}
{% if m.role == 'system' and not loop.first %}{{ raise_exception('system comes first') }}{% endif %}
<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments.items() %}
<parameter={{ key }}>
{{ value if value is string else value | tojson }}
</parameter>
{% endfor %}
</function>
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{{ '<think>\\n' if enable_thinking else '' }}{% endif %}"""


def write_model(folder, format, thinks):
    if format == "deepseek_v4":
        eos, markers = "<｜end▁of▁sentence｜>", ("<think>", "</think>", "｜DSML｜", *INFILL_MARKERS)
        write_text_side(folder, template=None, eos=eos, markers=markers, model_type=format)
    elif format == "qwen3_xml":
        switch = "{% set enable_thinking = enable_thinking is not false %}" if thinks else ""
        write_text_side(folder, template=switch + _QWEN3_XML, markers=("<tool_call>",))
    else:
        write_text_side(folder)
