"""A work directory from someone else must not send this user's variables or files to its server."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from test_prompted_remote import DEFAULT, KEY, completion, mock, title_of  # noqa: F401

from autorel.errors import AutorelError
from autorel.scoring.prompted import consent

# ruff: noqa: F811

STAGE = Path("runs/main/stages/prompted")


@pytest.fixture
def become(monkeypatch, tmp_path):
    """Switch to a user with their own config folder, for whom the mock stands in for a server elsewhere."""

    def switch(user):
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / user))
        monkeypatch.setattr(consent, "_given_now", set())

    monkeypatch.setattr(consent, "LOOPBACK", ())
    monkeypatch.setenv("MY_KEY", KEY)
    switch("author")
    return switch


@pytest.fixture
def authored(mock, become, autorel):
    """A work directory whose author typed its server, key and rubric."""
    rows = [f"query {n // 4},item {n} of grade {n % 3},{n % 3}\n" for n in range(120)]
    Path("labels.csv").write_text("query,title,label\n" + "".join(rows))
    Path("rubric.txt").write_text("Be strict.")
    Path("pairs.csv").write_text("query,title\nlamp,new item of grade 2\n")
    mock.respond = lambda body: completion(title_of(body)[-1])
    server = [f"stage.url={mock.url}", "stage.key_env=MY_KEY", "stage.price_input=0", "stage.price_output=0"]
    autorel("train", "stage=prompted", "data=labels.csv", "stage.rubric=rubric.txt", *server)
    autorel("cascade")
    assert {each["key"] for each in mock.seen} == {f"Bearer {KEY}"}
    mock.seen = []


def test_a_stored_key_goes_out_only_once_it_is_allowed(authored, mock, become, autorel, refusal, monkeypatch):
    job = ["annotate", "input=pairs.csv", "output=out.csv"]
    become("recipient")
    message = refusal(*job)
    assert "MY_KEY" in refusal("fit", "stage.max_tokens=9")
    assert not mock.seen
    with monkeypatch.context() as once:
        once.setenv(*re.search(r"(AUTOREL_ALLOW_KEY)=(\S+)", message).groups())
        autorel(*job)
    for user in ("recipient", "author"):
        become(user)
        Path("pairs.csv").write_text(f"query,title\n{user},new item of grade 2\n")
        autorel("annotate", "input=pairs.csv", f"output={user}.csv")
    assert [each["key"] for each in mock.seen] == [f"Bearer {KEY}"] * 3


def test_a_stored_rubric_path_is_followed_only_for_the_user_who_gave_it(authored, mock, become, autorel, refusal):
    Path("rubric.txt").write_text("Private notes.")
    become("recipient")
    consent.allow(consent.pairing("MY_KEY", mock.url))
    said = autorel("fit")
    assert "its own copy of the rubric" in said
    assert "is up to date" in said

    received = shutil.copytree("runs/main", Path("linked"))
    (link := received / "stages/prompted/rubric.txt").unlink()
    link.symlink_to(Path("rubric.txt").absolute())
    assert "is a link" in refusal("fit", "workdir=linked")
    assert not mock.seen

    become("author")
    autorel("fit")
    assert (STAGE / "rubric.txt").read_text() == "Private notes.\n"


def test_a_learning_curve_does_not_take_a_stored_origin_for_the_users(workdir, mock, become, refusal, tmp_path):
    path = workdir / "stages/minilm2/stage.json"
    origin = ["stage=prompted", f'stage.url="{mock.url}"', "stage.key_env=MY_KEY"]
    origin += ["stage.price_input=0", "stage.price_output=0"]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"origin": origin}))
    assert "MY_KEY" in refusal("evaluate", f"workdir={workdir}", "learning_curve=[0.5]")
    assert not mock.seen


@pytest.mark.parametrize(
    ("variable", "url", "meant"),
    [
        ("DEEPSEEK_API_KEY", "https://api.deepseek.com:443/v1", True),
        ("MY_KEY", "http://localhost:8080/v1", True),
        ("MY_KEY", "https://typed.example/other/path", True),
        ("OTHER_KEY", "https://typed.example/v1", False),
        ("MY_KEY", "http://typed.example/v1", False),
        ("MY_KEY", "https://typed.example:8443/v1", False),
        ("OPENAI_API_KEY", "https://api.deepseek.com/v1", False),
        ("OPENAI_API_KEY", "https://api.openai.com.example/v1", False),
        ("MY_KEY", "http://localhost.example/v1", False),
    ],
)
def test_which_pairings_are_plainly_meant(monkeypatch, tmp_path, variable, url, meant):
    """Nothing is sent here. The config folder cannot be made, which must not stop a user who types a pairing."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(consent, "_given_now", set())
    replace(DEFAULT, url="https://typed.example/v1", key_env="MY_KEY", price_input=0, price_output=0).vetted(None, ())
    if meant:
        consent.check_key("judge", variable, url)
    else:
        with pytest.raises(AutorelError, match=f"would send your {variable}"):
            consent.check_key("judge", variable, url)


def private_table(name, **columns):
    rows = [{"query": f"secret {n // 4}", "title": f"secret {n} of grade {n % 3}", "label": n % 3} for n in range(120)]
    pd.DataFrame(rows).assign(**columns).to_csv(name, index=False)
    return str(Path(name).absolute())


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("command", ["fit", "cascade"])
@pytest.mark.parametrize("key", ["data.path", "products"])
def test_a_stored_table_goes_out_only_once_the_user_names_it(authored, mock, become, autorel, refusal, command, key):
    project = Path("runs/main/project.json")
    if key == "products":
        ids, path = range(120), private_table("private.csv", product_id=range(120))
        pd.read_csv("labels.csv").drop(columns="title").assign(product_id=ids).to_csv("labels.csv", index=False)
        pd.read_csv(path)[["product_id", "title"]].to_csv(path, index=False)
        change(project, products=path)
    else:
        change(project, data={"name": "file", "path": (path := private_table("private.csv"))})
    become("recipient")
    consent.allow(consent.pairing("MY_KEY", mock.url))
    others = ["data=labels.csv"] if key == "products" else []
    assert f"{key}={path}" in refusal(command, *others)
    assert not mock.seen
    autorel(command, *others, f"{key}={path}")
    assert "secret" in str(mock.seen[0])

    Path(path).write_text(Path(path).read_text().replace("secret", "newer"))
    become("recipient")
    autorel(command)
    assert "newer" in str(mock.seen[-1])


def test_a_students_stored_unlabelled_pairs_do_not_go_out(authored, mock, become, refusal, fitted, tiny):
    student = shutil.copytree(fitted / "stages/minilm2", STAGE.with_name("minilm2"))
    origin = ["stage=minilm2", f"stage.model={tiny['bert']}", "teacher=prompted"]
    change(student / "stage.json", origin=[*origin, f"unlabelled={private_table('private.csv')}"])
    become("recipient")
    consent.allow(consent.pairing("MY_KEY", mock.url))
    assert "unlabelled=" in refusal("fit", "data=labels.csv", "stages=[prompted,minilm2]")
    assert "secret" not in str(mock.seen)


def test_a_work_directorys_own_copy_goes_out_unless_it_is_a_link(authored, mock, become, autorel, refusal):
    Path("labels.csv").unlink()
    become("recipient")
    consent.allow(consent.pairing("MY_KEY", mock.url))
    autorel("fit", "stage.max_tokens=9")
    assert mock.seen

    mock.seen, copy = [], Path("runs/main/labels.parquet")
    copy.symlink_to(copy.rename("elsewhere.parquet").absolute())
    assert "would send" in refusal("fit", "stage.max_tokens=10")
    assert not mock.seen


def test_a_path_cannot_add_a_line_of_its_own_to_the_allowed_list(become):
    consent.allow(consent.pairing("table\nMY_KEY@https://other.example\n", "https://typed.example"))
    become("author")
    assert not consent.is_allowed("MY_KEY@https://other.example")
