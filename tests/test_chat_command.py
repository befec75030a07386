import signal
import subprocess
import sys

from benchmarks.programs import free_port
from tests.support.waiting import eventually

COMMAND = [sys.executable, "-m", "briskgate", "chat", "--url"]


def chat(url, *flags, typed=""):
    return subprocess.run([*COMMAND, url, *flags], input=typed, capture_output=True, text=True)


def test_a_chat_keeps_its_history_until_new(scripted_server):
    typed = "red \x1b[2J\u2028é\n\n<recite>\n/new\n<recite>\n/exit\nunread\n"
    done = chat(scripted_server.url, "--system", "S", typed=typed)
    shown = "red [2J\u2028é"
    assert (done.returncode, done.stdout) == (0, f"{shown}\nS|{shown}|{shown}|\nS|\n")
    assert done.stderr.count("stop end_token") == 3


def test_one_message_with_a_rule_and_a_stored_conversation(scripted_server):
    url, stored = f"{scripted_server.url}/v1/", ("--conversation", "terminal")
    assert chat(url, "One. Two.", "--sentences", "1", *stored).stdout == "One.\n"
    assert chat(url, "<recite>", *stored).stdout == "One. Two.|One.|\n"


def test_piped_text_joins_the_question_and_a_url_needs_no_scheme(scripted_server):
    done = chat(f"127.0.0.1:{scripted_server.port}", "Sum up:", typed="\ufeffone\r\ntwo\r\n")
    assert done.stdout == "Sum up:\n\none\ntwo\n"


def test_failures_are_one_line(replica):
    url = replica("--api-key", "k").url
    for words, flags in {
        "Start `briskgate serve`": [f"http://127.0.0.1:{free_port()}"],
        "Pass --api-key": [url],
        "does not exist": [url, "--api-key", "k", "--model", "other"],
        "NaN": [url, "--api-key", "k"],
    }.items():
        done = chat(*flags, "a<nan>")
        assert (done.returncode, done.stderr.count("\n"), words in done.stderr) == (1, 1, True)


def test_ctrl_c_stops_the_reply_and_the_chat_goes_on(serve_scripted):
    server = serve_scripted(step_seconds=0.05)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, server.url], text=True, **pipes) as process:
        print("x" * 400, file=process.stdin, flush=True)
        assert process.stdout.read(1) == "x"
        process.send_signal(signal.SIGINT)
        eventually(lambda: server.metric("requests_total", outcome="cancelled"))
        out, notes = process.communicate("next\n")
    assert (out.endswith("\nnext\n"), "stopped by you" in notes) == (True, True)
