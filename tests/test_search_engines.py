"""``search`` on real engines. Each starts once, unless AUTOREL_TEST_OPENSEARCH or _SOLR gives a test server's URL."""

import json
import os
import random
import uuid
from contextlib import nullcontext
from pathlib import Path

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import search_engines

import autorel as package

pytestmark = pytest.mark.xdist_group("search_engines")

WORDS = [f"w{number}" for number in range(12)]
AWKWARD = [
    *('27" monitor', '"w1 w2"', "w1 -w2", "+w1 w2", "w1 AND w2", "NOT w1", "w1 OR", "w1 && w2", "w1 || w2", "w1 | w2"),
    *("w*", "w?", "w1~2", "w1^9", "(w1", "[w1 TO w3]", "/w./", "title:w1", "*:*", "w1\\", "!w1", "-", "w1 {{query}}"),
    *("{!lucene}w1", "${rows} w1", "${x:w2}", "w1 'w2", "é 椅子 w1"),
]
RANGES = [">w1", "<w2"]


def products():
    generator = random.Random(0)
    titles = [" ".join(generator.choices(WORDS, k=generator.randint(2, 5))) for _ in range(120)] + AWKWARD
    return {f"{n:03}": {"title": title, "exact": title, "tags": ["a", f"t{n}"]} for n, title in enumerate(titles)}


def server(name):
    url = os.environ.get(f"AUTOREL_TEST_{name.upper()}")
    return nullcontext(url) if url else getattr(search_engines, name)()


def searcher(**fixed):
    def search(queries, template, **keys):
        queries = pa.table({"query": queries}) if isinstance(queries, list) else queries
        return package.search(queries, template=template, **fixed | {"retries": 0} | keys).tables["run"]

    return search


def found(run):
    """Each query's set of products."""
    sets = {query: set() for query in run["query"].to_pylist()}
    for row in run.to_pylist():
        sets[row["query"]] |= {row["product_id"]} - {None}
    return sets


def sharing_a_word(queries):
    """What a plain-text search must find, with a whitespace analyser."""
    words = {id: set(product["title"].lower().split()) for id, product in products().items()}
    return {query: {id for id in words if words[id] & set(query.lower().split())} for query in queries}


def equal_to(queries):
    return {query: {id for id, product in products().items() if product["exact"] == query} for query in queries}


class TestOpenSearch:
    @pytest.fixture(scope="class")
    @staticmethod
    def engine():
        with server("opensearch") as url, httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
            index = f"autorel-test-{uuid.uuid4().hex}"
            words = {"tokenizer": "whitespace", "filter": ["lowercase"]}
            settings = {"number_of_shards": 2, "number_of_replicas": 0, "analysis": {"analyzer": {"default": words}}}
            mappings = {"properties": {"exact": {"type": "keyword"}, "offers": {"type": "nested"}}}
            client.put(index, json={"settings": settings, "mappings": mappings}).raise_for_status()
            lines = []
            for id, product in products().items():
                more = {
                    "price": int(id) * 7 % 131,
                    "brand": {"name": f"b{id}"},
                    "offers": [{"shop": "x"}, {"shop": "y"}],
                }
                lines += [{"index": {"_id": id}}, product | more | {"sku": f"sku{id}"}]
            body, headers = "".join(json.dumps(line) + "\n" for line in lines), {"Content-Type": "application/x-ndjson"}
            assert not client.post(f"{index}/_bulk?refresh=true", content=body, headers=headers).json()["errors"]
            yield client, url, index
            client.delete(index)

    @pytest.fixture
    def search(self, engine):
        return searcher(url=engine[1], index=engine[2])

    @pytest.mark.parametrize(
        "template",
        [
            {"query": {"match": {"title": "{{query}}"}}},
            {"query": {"constant_score": {"filter": {"match": {"title": "{{query}}"}}}}},
            {"query": {"match": {"title": "{{query}}"}}, "sort": ["price"]},
            {"query": {"match": {"title": "{{query}}"}}, "sort": ["price"], "track_scores": True},
        ],
        ids=["scored", "tied", "sorted", "sorted with scores"],
    )
    def test_ndcg_equals_rank_eval(self, engine, search, template):
        client, _, index = engine
        generator, queries = random.Random(1), [*WORDS, "w1 w2", "w3 w4 w5", "nothing"]
        rows = [(q, id, generator.randint(0, 2)) for q in queries for id in generator.sample(list(products()), 80)]
        labels = pa.table(list(zip(*rows, strict=True)), ["query", "product_id", "label"])
        package.export(labels, format="elasticsearch", index=index, output="rank_eval.json")
        body = json.loads(Path("rank_eval.json").read_bytes())
        assert not client.post(f"{index}/_rank_eval", json=body).raise_for_status().json()["failures"]
        for request in body["requests"]:
            query = request["request"]["query"]["match"]["title"]
            request["request"] = json.loads(json.dumps(template).replace("{{query}}", query))
        theirs = client.post(f"{index}/_rank_eval", json=body).raise_for_status().json()

        search(queries, template, output="run.csv")
        ours = package.compare("run.csv", labels, gains=[0, 1, 3])
        assert theirs["metric_score"] > 0.1
        assert ours["runs"]["run"]["ndcg"] == pytest.approx(theirs["metric_score"], abs=1e-9)

    @pytest.mark.parametrize(
        "query",
        [
            {"match": {"title": "{{query}}"}},
            {"query_string": {"query": "{{query}}", "default_field": "title"}},
            {"query_string": {"query": "title:({{query}})"}},
            {"query_string": {"query": "{{query}}", "fields": ["title"], "escape": True}},
            {"simple_query_string": {"query": "{{query}}", "fields": ["title"]}},
        ],
    )
    def test_a_query_stays_text(self, search, query):
        assert found(search(AWKWARD, {"query": query}, k=200)) == sharing_a_word(AWKWARD)

    def test_a_query_is_no_range(self, search):
        run = search(RANGES, {"query": {"query_string": {"query": "title:({{query}})"}}}, k=200)
        assert list(found(run).values()) == list(sharing_a_word(["w1", "w2"]).values())

    @pytest.mark.parametrize("kind", ["wildcard", "regexp"])
    def test_a_query_is_no_pattern(self, search, kind):
        assert found(search(AWKWARD, {"query": {kind: {"exact": {"value": "{{query}}"}}}})) == equal_to(AWKWARD)

    def test_a_raw_query_keeps_its_operators(self, search):
        run = search(["w1 -w2"], {"query": {"query_string": {"query": "{{raw_query}}", "fields": ["title"]}}}, k=200)
        sets = sharing_a_word(["w1", "w2"])
        assert found(run)["w1 -w2"] == sets["w1"] - sets["w2"]

    def test_nested_and_list_fields_with_or_without_batches(self, engine, search):
        template, queries = {"query": {"match": {"title": "{{query}}"}}, "size": 1}, [*WORDS, "nothing"]
        keys = {
            "fields": ["title", "brand=brand.name", "tags", "offers.shop", "first=offers.0.shop", "price"],
            "id": "sku",
        }
        run = search(queries, template, **keys, output="run.parquet")
        assert run == pq.read_table("run.parquet") == search(queries, template, **keys, batch=1)
        assert run == search(
            queries, template, **keys, url=f"{engine[1]}/?request_cache=false", service="elasticsearch"
        )
        assert len(run) == 10 * len(WORDS) + 1
        row = run.to_pylist()[0]
        id = row["product_id"].removeprefix("sku")
        assert list(row.values())[4:] == [
            products()[id]["title"],
            f"b{id}",
            f"a, t{int(id)}",
            "x, y",
            "x",
            int(id) * 7 % 131,
        ]

    @pytest.mark.parametrize("batch", [1, 20])
    def test_faults_are_errors(self, engine, search, batch):
        match = {"match": {"title": "{{query}}"}}
        # One product's shard fails, and the other answers.
        script = {"source": "if (doc['price'].contains(88L)) { throw new IllegalArgumentException('odd') } return true"}
        for template, keys, message in [
            ({"query": match, "terminate_after": 1}, {}, "terminated_early"),
            (
                {"query": {"bool": {"should": match, "filter": {"script": {"script": script}}}}},
                {},
                "_shards.failed: odd",
            ),
            ({"query": {"mtach": {"title": "{{query}}"}}}, {}, r"unknown query \[mtach\]"),
            ({"query": match}, {"index": "absent"}, "no such index"),
            ({"query": match}, {"index": "absent*"}, "no index that matches"),
            ({"query": match}, {"fields": ["title=name"]}, "no field 'name'"),
        ]:
            with pytest.raises(package.AutorelError, match=message):
                search(WORDS, template, **keys, batch=batch, output="run.csv", restart=True)
            assert not Path("run.csv").exists()


class TestSolr:
    @pytest.fixture(scope="class")
    @staticmethod
    def search():
        with server("solr") as url:
            documents = [{"id": id} | product for id, product in products().items()]
            httpx.post(
                f"{url}/solr/shop/update?commit=true", json=documents, timeout=120, trust_env=False
            ).raise_for_status()
            yield searcher(service="solr", url=url, index="shop")

    @pytest.mark.parametrize(
        "template",
        [
            {"query": "title:({{query}})"},
            {"query": "{{query}}", "params": {"df": "title"}},
            {"params": {"q": "{{query}}", "defType": "edismax", "qf": "title", "rows": 1, "omitHeader": True}},
            {"query": {"edismax": {"query": "{{query}}", "qf": "title"}}, "limit": 1},
            {"query": "{!edismax qf=title v=$text}", "params": {"text": "{{query}}"}},
        ],
    )
    def test_a_query_stays_text(self, search, template):
        assert found(search(AWKWARD, template, k=200)) == sharing_a_word(AWKWARD)

    @pytest.mark.parametrize(
        "template",
        [
            {"query": "{!field f=exact}{{query}}"},
            {"query": {"term": {"f": "exact", "query": "{{query}}"}}},
            {"query": "{!term f=exact v=$text}", "params": {"text": "{{query}}"}},
        ],
    )
    def test_a_literal_parser_gets_no_backslashes(self, search, template):
        expected = {query: set() if "${" in query else ids for query, ids in equal_to(AWKWARD).items()}
        assert found(search(AWKWARD, template)) == expected

    def test_dismax_sees_no_operators(self, search):
        template = {"query": "{{query}}", "params": {"defType": "dismax", "qf": "title", "mm": 1}}
        plain = {
            '"w1 w2"': "w1 w2",
            "w1 -w2": "w1 w2",
            "+w1 w2": "w1 w2",
            "w1 AND w2": "w1 and w2",
            "w1 && w2": "w1 w2",
        }
        sets = found(search(AWKWARD, template, k=200))
        assert {query: sets[query] for query in plain} == {q: sharing_a_word([p])[p] for q, p in plain.items()}

    def test_order_and_fields(self, search):
        run = search(["w1", "nothing"], {"query": "title:({{query}})", "sort": "id desc"}, fields=["title", "tags"])
        ids = sorted(sharing_a_word(["w1"])["w1"], reverse=True)[:10]
        assert run["product_id"].to_pylist() == [*ids, None]
        assert run["score"].to_pylist() == [*range(-1, -11, -1), None]
        assert run["tags"].to_pylist()[:10] == [f"a, t{int(id)}" for id in ids]

    def test_faults_are_errors(self, search):
        with pytest.raises(package.AutorelError, match="partialResults"):
            search(["w*"], {"query": "title:{{raw_query}}", "params": {"maxHitsAllowed": 1}}, k=2)
        with pytest.raises(package.AutorelError, match="undefined field"):
            search(["w1"], {"query": "name:({{query}})"})
