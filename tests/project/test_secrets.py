"""No secret leaves, and no data is taken for one. All the secrets here are made up."""

import os
import stat
import subprocess
from pathlib import Path

import pytest
from all_stores import only_run
from scripts import command, script

import trackhub
from trackhub._base.secrets import mask_text

VARIABLES = {
    "PGPASSWORD": "madeup-pg",
    "DB_PASS": "madeup-db",
    "GITHUB_PAT": "madeup-pat-1",
    "KAGGLE_KEY": "madeup-kaggle",
    "ANTHROPIC_KEY": "madeup-anthropic",
    "AZURE_STORAGE_KEY": "madeup/azure+key==",
    "SLURM_JWT": "madeup.slurm.jwt",
    "HF_TOKEN_WRITE": "madeup-write",
    "ACME_KEY": "madeup7f3k9q2m8x1z",
    "NOTIFY": "https://hooks.slack.com/services/T0/B0/madeupHook",
}
SHAPES = [
    "hf_madeup" + "AbCd" * 7,
    "ghp_madeup" + "a1B2c3" * 5,
    "sk-proj-madeup" + "x9Y8" * 8,
    "eyJhbGciOiJub25lIn0.eyJzdWIiOiJtYWRldXAifQ.madeup",
    "-----BEGIN RSA PRIVATE KEY-----\nmadeupAAAA\nmadeupBBBB\n-----END RSA PRIVATE KEY-----",
    "Authorization: Token madeup-header",
    "https://bucket.invalid/a?Expires=1&Signature=madeup%2Bsigned",
    "https://bucket.invalid/a?X-Amz-Signature=madeup0123&b=1",
]
PARAMS = {
    "pass": "madeup-pass",
    "auth": "madeup:auth",
    "api_keys": ["madeup-one", "madeup-two"],
    "db": {"password": "madeup 'it\\s' é"},
}

TRAINER = f"""
import subprocess
params, shapes = {PARAMS!r}, {SHAPES!r}
secret = params["pass"]
config = {{"login": f"me -p {{secret}}", **params, **{{f"seen{{n}}": each for n, each in enumerate(shapes)}}}}
with trackhub.start("p", id="job", name=f"with {{secret}}", tags=[secret, shapes[0]], config=config) as run:
    print(os.environ, sys.argv, params.items(), *shapes, sep="\\n")
    for name, value in params.items():
        print(name, value, f"{{name}} = {{value}}", f"{{name:<20}}: {{value}}", f"| {{name}} | {{value}} |")
    print("printed-only")
    run.step({{"loss": 1.0}})
    run.log({{"about": trackhub.Text(f"{{params}} {{shapes}}"), "rows": trackhub.Table([[1, secret]])}})
    run.log({{"picture": trackhub.Image([[0, 255]], caption=secret)}})
    run.log_summary({{"said": secret}})
    subprocess.run(["false", sys.argv[2], os.environ["DB_PASS"], params["db"]["password"]], check=True)
"""


def files_with(text, folder="."):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != "train.py")
    return sorted(str(path) for path in paths if text.encode() in path.read_bytes())


def git(*arguments, check=True):
    return subprocess.run(["git", *arguments], capture_output=True, text=True, check=check).stdout


def test_no_tracker_and_no_commit_gets_a_secret_or_the_console():
    git("init", "--quiet")
    done = script(TRAINER, "--hub-token", "madeup-flag", env=os.environ | VARIABLES, status=1)
    assert "madeup-flag" in done.stdout
    command("edit", "job", "--note", f"try {SHAPES[1]}", "--tag", SHAPES[2])
    for tracker, run in only_run().items():
        assert (run.status, run.series["loss"], run.params["pass"]) == ("failed", [(1, 1.0)], "***"), tracker
    assert files_with("CalledProcessError", "dvclive")
    assert files_with("madeup") == []
    assert [Path(path).parts[0] for path in files_with("printed-only")] == [".trackhub"]
    Path("train.py").unlink()
    git("add", "-A")
    assert "dvclive/" in git("ls-files")
    assert git("grep", "--cached", "-l", "-e", "madeup", "-e", "printed-only", check=False) == ""
    assert "printed-only\n" in command("logs", "job").stdout


@pytest.mark.parametrize(
    "text",
    [
        "ms/token: 12.3 loss/token=0.31 time/token=4.1ms tokens=5",
        "query_token=[Q] target_token='yes' label_token: entailment think_token=</think>",
        "sort_key=val_loss s3_key=data/train_0001_final forward_pass=bf16 pass: 0.71 use_auth_token=True",
        "sk-learn-hyperparameter-search hf_transformers_version_check PWD=/home/me",
    ],
)
def test_data_in_a_line_is_kept(text):
    assert mask_text(text) == text


def test_data_in_params_is_kept():
    config = {
        "query_token": "[Q]",
        "target_token": "yes",
        "max_token": 512,
        "text_key": "input_text",
        "pass": 2,
    }
    with trackhub.start(trackers=[], config=config) as run:
        assert run.config == config


def test_a_weak_password_is_masked_as_a_whole_word_and_never_in_a_trackers_path(monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "postgres")
    monkeypatch.setenv("PIN_PASSWORD", "123456")
    assert mask_text("postgresql postgres 0.123456 123456") == "postgresql *** 0.123456 ***"
    with trackhub.start(id="job", trackers={"tensorboard": {"dir": "postgres/runs", "inline": True}}) as run:
        run.step({"loss": 1.0})
    assert b"postgres/runs" in (run.dir / "trackers/tensorboard/target.json").read_bytes()


@pytest.mark.early_provenance
def test_only_the_owner_can_read_the_console_and_the_diff():
    git("init", "--quiet")
    Path("notes.txt").write_text("one\n", encoding="utf-8")
    git("add", "notes.txt")
    git("commit", "--quiet", "-m", "Begin")
    Path("notes.txt").write_text("private words\n", encoding="utf-8")
    with trackhub.start(id="job", trackers=[]):
        print("private words\nmore private words", end="", flush=True)
    holders = files_with("private words", ".trackhub")
    assert [stat.S_IMODE(os.stat(path).st_mode) for path in holders] == [0o600] * 3
    assert "+private words" in command("show", "job", "--all").stdout
