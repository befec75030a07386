import csv
import io
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from briskgate.corpus.prose import PIECE_BYTES
from briskgate.corpus.reader import SAMPLE, read_records
from briskgate.corpus.selection import split
from briskgate.errors import StartupError
from tests.support.mutations import mutated_bytes, mutated_values

PAIRS = [("Hi; there, you", 'Say "café"'), ("Two\nlines\u2028🦉", "3")]
CSV = 'prompt,response\n"Hi; there, you","Say ""café"""\n"Two\nlines\u2028🦉",3\n'
CHATS = [
    {"messages": [{"role": "user", "content": p}, {"role": "assistant", "content": r}]}
    for p, r in PAIRS
]
JSONL = "".join(json.dumps(chat, ensure_ascii=False) + "\n" for chat in CHATS)
FORMS = {
    "lines.jsonl": JSONL,
    "blank lines.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "joined.jsonl": JSONL.replace("}\n{", "}\n\ufeff{"),
    "other case.JSONL": JSONL.replace("messages", "Messages").replace('"user"', '"User"'),
    "saved by notepad.txt": JSONL,
    "array.json": json.dumps(CHATS, indent=2),
    "bare.jsonl": "\n".join(json.dumps(chat["messages"]) for chat in CHATS),
    "flat.json": json.dumps([{"Prompt": p, "completion": r, "id": [1]} for p, r in PAIRS]),
    "sharegpt.json": json.dumps(
        [
            {"conversations": [{"from": "human", "value": p}, {"From": "GPT", "value": r}]}
            for p, r in PAIRS
        ]
    ),
    "plain.csv": CSV,
    "semicolons.csv": CSV.replace('",', '";').replace("t,r", "t;r"),
    "tabs.txt": CSV.replace('",', '"\t').replace("t,r", "t\tr"),
    "unicode text.txt": CSV.replace('",', '"\t').replace("prompt,response", "Question\tAnswer"),
    "title.csv": "Prompt,\nExported on Monday, by us\n\n" + CSV,
    "excel.csv": "sep=,\n" + CSV + ",\n,\n",
    "header case.csv": CSV.replace("prompt,response", ' Prompt , "RESPONSE"'),
    "other columns.csv": "id,Answer,Question\n"
    '1,"Say ""café""","Hi; there, you"\n\n2,3,"Two\nlines\u2028🦉"\n',
}


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_records(tmp_path / name, **options)


def pairs(records):
    return [tuple(message.content for message in record.messages) for record in records]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_and_encoding_gives_the_same_records(name, tmp_path):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"):
        for ending in ("\n", "\r\n"):
            content = FORMS[name].replace("\n", ending).encode(encoding)
            records = read(tmp_path, name, content, need_answers=True, allow_text=False)
            assert pairs(records) == PAIRS
            assert [message.role for message in records[0].messages] == ["user", "assistant"]


def test_a_csv_that_excel_saved_in_windows_1252_reads_right(tmp_path, capsys):
    content = "prompt;response\r\nWhere’s the café?;“Für 5 €” – naïve\r\n".encode("cp1252")
    assert pairs(read(tmp_path, "a.csv", content)) == [("Where’s the café?", "“Für 5 €” – naïve")]
    assert "Windows-1252" in capsys.readouterr().err


CELLS = st.text(st.characters(exclude_categories=["Cs", "Cc"], include_characters='\n",;'))
CELLS = CELLS.map(lambda text: f"<{text}>")


@settings(max_examples=60)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, rows, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(
        [("prompt", "response"), *rows]
    )
    assert pairs(read(tmp_path_factory.getbasetemp(), "any.csv", text.getvalue())) == rows


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.jsonl", JSONL + '\n{"messages": [}\n', "line 4: it is not JSON"),
        ("a.jsonl", '{"messages": [\n' + JSONL, "line 1: it is not JSON"),
        ("a.json", '[\n{"prompt": "a", "response": "b"},\n{"prompt" "a"}]', "line 3: it is not"),
        ("a.json", '[{"prompt": "a", "response": "b"},\n\n7]', "line 3: a record should be"),
        ("a.jsonl", JSONL + '{"messages": [{"role": "bot"}]}', r"line 3: messages\[0\].role"),
        ("a.jsonl", JSONL + '{"prompt": "a"}', "line 3: it has no response"),
        ("a.jsonl", '{"prompt": "\\ud83e", "response": "b"}', "line 1: .*surrogate"),
        ("a.jsonl", '{"dialogue": []}', "line 1: a record should have messages"),
        ("a.jsonl", "[" * 100_000, "line 1: it is nested too deeply"),
        ("a.csv", CSV + "Well, hello,hi\n", "line 5: it has more cells"),
        ("a.csv", "prompt,response,notes\na,b,\nWell, hello,hi,\n", "line 3: it has more cells"),
        ("a.csv", CSV + '"open,b\nc,d\n', "line 5: a quote is not closed"),
        ("a.csv", "Title\n" + CSV + "a,\n", "line 6: it has no response"),
        ("a.csv", CSV + ",b\n", "line 5: the prompt is empty"),
        ("a.csv", "a,b\nc,d\n", "line 1: no header row"),
        ("a.csv", "prompt,Prompt,response\n", "line 1: two columns"),
        ("a.csv", "prompt,response\n", "has no records"),
        (
            "a.csv",
            "prompt,response\na,b".encode("utf-16")[:-1],
            "line 2: it is not valid",
        ),
        ("a.xlsx", b"PK\3\4....", "is not a text file"),
        ("a.txt", "\nJust prose.", "line 2: this is plain text"),
    ],
    ids=range(20),
)
def test_a_bad_record_is_named_by_its_line(name, content, problem, tmp_path):
    with pytest.raises(StartupError, match=problem):
        read(tmp_path, name, content, need_answers=True, allow_text=False)


def test_tools_weights_and_alpacas_inputs(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "assistant", "content": "Welcome"},
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": "b", "weight": 0},
        {"role": "user", "content": "c"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    chat = {"messages": messages, "tools": [{"type": "function", "function": {"name": "f"}}]}
    alpaca = {"instruction": "Add", "input": "1 and 2", "output": 3, "system": "S"}
    first, second = read(tmp_path, "a.json", json.dumps([chat, alpaca]))
    assert (first.answers, first.tools[0].name, first.messages[1].content) == ([4], "f", "a")
    assert pairs([second]) == [("S", "Add\n\n1 and 2", "3")]


def test_nothing_in_a_record_goes_unread_without_a_word(tmp_path, capsys):
    records = [
        {"instruction": "Sum up", "context": "C", "response": "    indented\n", "notes": []},
        {"user": "someone", "query": "Q", "answer": "A"},
        {"text": "T", "label": "L"},
        {"system": "S", **CHATS[0]},
    ]
    found = pairs(read(tmp_path, "a.json", json.dumps(records)))
    assert found == [("Sum up\n\nC", "    indented\n"), ("Q", "A"), ("T", "L"), ("S", *PAIRS[0])]
    assert "not used: 'notes', 'user'" in capsys.readouterr().err


def test_prose_is_cut_into_pieces_and_no_word_is_lost(tmp_path):
    prose = "A line.\nAnother.\n\n" * 100 + "well-known " * 500 + "\n" + "鬱 " * 900
    records = read(tmp_path, "a.txt", prose)
    assert " ".join(record.text for record in records).split() == prose.split()
    assert max(len(record.text.encode()) for record in records) <= PIECE_BYTES
    assert read(tmp_path, "b.md", prose.replace("\n\n", "\r\n\r\n\r\n").encode("utf-16")) == records


def test_a_repeated_question_is_never_on_both_sides_of_a_split():
    records = read_records(SAMPLE) * 3
    learnt, held_out = split(records, 0.25, seed=1)
    assert (len(learnt), len(held_out)) == (36, 12)
    assert not any(record in learnt for record in held_out)


def test_one_question_under_many_system_prompts_is_many_questions(tmp_path):
    rows = "".join(f"document {n},Sum up,{n}\n" for n in range(50))
    parts = split(read(tmp_path, "a.csv", f"system,prompt,response\n{rows}"), 0.1, seed=0)
    assert list(map(len, parts)) == [45, 5]


@pytest.mark.parametrize(
    "name", ["lines.jsonl", "array.json", "flat.json", "sharegpt.json", "plain.csv"]
)
def test_a_damaged_file_is_read_or_refused_with_its_name(name, tmp_path):
    rounds = int(os.environ.get("FUZZ_ROUNDS", 160))
    damaged = list(mutated_bytes(FORMS[name].encode(), rounds))
    if name.endswith(".json"):
        damaged += mutated_values(json.loads(FORMS[name]), rounds)
    refusals = []
    for content in damaged:
        (tmp_path / name).write_bytes(content)
        try:
            assert read_records(tmp_path / name)
        except StartupError as error:
            refusals.append(str(error))
    assert 0 < len(refusals) < len(damaged)
    assert all(name in refusal for refusal in refusals)


def test_sharegpt_with_a_system_prompt_and_tools(tmp_path):
    turns = [
        {"from": "human", "value": "Time?"},
        {"from": "function_call", "value": '{"name": "now", "arguments": {"zone": "UTC"}}'},
        {"from": "observation", "value": "12:00"},
        {"from": "gpt", "value": "Noon."},
    ]
    given = {"conversations": turns, "system": "Be brief.", "tools": '[{"name": "now"}]'}
    (record,) = read(tmp_path, "a.jsonl", json.dumps(given))
    system, _, call, result, answer = record.messages
    assert (system.content, record.tools[0].name, answer.content) == ("Be brief.", "now", "Noon.")
    assert (call.calls[0].arguments, result.call_id) == ('{"zone": "UTC"}', call.calls[0].id)
    with pytest.raises(StartupError, match=r"line 1: conversations\[0\] is from 'robot'"):
        read(tmp_path, "b.jsonl", '{"conversations": [{"from": "robot", "value": "Hi"}]}')


def read_one(tmp_path, record):
    (tmp_path / "data.jsonl").write_text(json.dumps(record))
    (found,) = read_records(tmp_path / "data.jsonl")
    return found


def test_a_prompt_and_a_completion_may_be_lists_of_messages(tmp_path):
    first, second = (chat["messages"] for chat in CHATS)
    record = read_one(tmp_path, {"prompt": [*first, second[0]], "completion": second[1:]})
    assert [each.content for each in record.messages] == [*PAIRS[0], *PAIRS[1]]
    assert record.unwanted == {0, 1, 2}


def test_calls_and_results_with_no_ids_are_paired_in_order(tmp_path):
    calls = [
        {"type": "function", "function": {"name": name, "arguments": {"a": 1}}} for name in "fg"
    ]
    results = [{"role": "tool", "content": name} for name in "fg"]
    step = [{"role": "assistant", "tool_calls": calls}, *results]
    messages = read_one(tmp_path, {"messages": [CHATS[0]["messages"][0], *step, *step]}).messages
    made = {call.id: (call.name, call.arguments) for each in messages for call in each.calls}
    answers = {each.call_id: (each.content, '{"a": 1}') for each in messages if each.call_id}
    assert (len(made), made) == (4, answers)


def test_alpacas_history_gives_the_earlier_turns(tmp_path):
    given = {"system": "S", "instruction": "Q", "output": "A", "history": PAIRS}
    assert [each.content for each in read_one(tmp_path, given).messages] == [
        "S",
        *PAIRS[0],
        *PAIRS[1],
        "Q",
        "A",
    ]
    with pytest.raises(StartupError, match="history should be a list of"):
        read_one(tmp_path, given | {"history": ["Hi"]})
