"""The help texts, which load no library."""

OVERVIEW = """\
autorel: search relevance labels from a calibrated cascade of fine-tuned classifiers

  autorel fit data.path=labels.csv
  autorel annotate input=pairs.csv output=graded.parquet

Commands
  fit        train a line-up of stages, tune the cascade and evaluate it
  train      fine-tune one stage
  cascade    calibrate the trained stages and choose the routing
  evaluate   measure on the test rows and write the report
  annotate   label a file, a folder or a glob
  compare    NDCG of rankings, with intervals and causes
  review     send pairs to people and take their grades back
  export     labels in other tools' formats, and as training sets

Every command takes key=value arguments, and workdir= (runs/main by default).
autorel COMMAND --help shows the keys that matter, and docs/keys.md has them all."""

_DATA = """\
  data.path=FILE         labelled CSV, TSV, JSON Lines, Parquet or xlsx, or [a list]; or data=demo, esci, wands
  columns.query=NAME     likewise columns.title, .label, .query_id and .product_id
  grades=[Bad,Fair,Good] named labels, worst first; ignore=[Unsure] leaves labels out"""

_TARGET = """\
  target.accuracy=0.89   or target.max_drop=0.005 (the default), or target.cost=2
  target.confidence=0.9  how sure to be that the target holds; null takes the estimate
  costs=[1,10,40]        each stage's cost, in place of its measured speed and price.hour
  force=true             put the cascade in use although it shows no skill"""

COMMANDS = {
    "fit": f"""\
Train the stages that are out of date, tune the cascade, and evaluate it.

  autorel fit data.path=labels.csv stages=[minilm2,minilm]

{_DATA}
  stages=[A,B]           minilm2, minilm, multilingual, smollm, deberta, gemma2b, llama8b, prompted
  stage.epochs=2         any stage.* key applies to every stage
{_TARGET}
  experiment=paper       the paper's models and recipe""",
    "train": f"""\
Fine-tune one stage, score the held-out rows and measure its speed.

  autorel train stage=minilm data.path=labels.csv

{_DATA}
  stage=NAME             minilm2, minilm, multilingual, smollm, deberta, gemma2b, llama8b, prompted
  stage.model=ID         any hub id or folder; stage.name names the result
  stage.epochs=2         also stage.lr, stage.batch_size, stage.max_length, stage.lora.qlora
  trainer=ddp            auto, cpu, gpu, ddp or fsdp; logger=wandb
  teacher=cascade        with unlabelled=FILE, also learn from the cascade or a stage
  --multirun             try each of stage.lr=3e-5,1e-4 and rank them""",
    "cascade": f"""\
Calibrate the trained stages and choose the routing.

  autorel cascade target.accuracy=0.89

{_TARGET}
  stages=[A,B]           the line-up; by default every trained stage, cheapest first
  router=fused           or paper
  calibrator=NAME        per_class_isotonic, isotonic, temperature, platt or none
  thresholds=sweep       or optuna, or fixed with thresholds.tau=[0.9,0.85,0.8]
  scores=FILE            a score table in place of trained stages
  restore=true           go back to the previous cascade""",
    "evaluate": """\
Measure the cascade on the test rows, and write report.html, metrics.json and predictions.parquet.

  autorel evaluate workdir=runs/main

  learning_curve=[0.25,0.5]  retrain the cheapest stage on these shares, to see if more labels would pay
  logger=wandb               also send the figures and plots to W&B""",
    "annotate": """\
Label pairs. If the job is stopped, the same command carries on.

  autorel annotate input=pairs.csv output=graded.parquet

  input=PATH             a file, folder, glob or URL, or [a list]; gzip is fine
  output=FILE            .csv, .tsv, .jsonl, .json, .parquet or .xlsx
  columns.query=NAME     and columns.title, if they differ from those of the labelled data
  known=FILE             keep people's grades where they exist
  min_confidence=0.8     mark less confident grades as needs_review
  dry_run=true           predict time, cost and shares from a sample
  device=auto            cpu or gpu; workers=N limits the cores or GPUs
  engine=ray             run on Ray; ray.address=HOST:PORT joins a cluster""",
    "compare": """\
Measure rankings by NDCG, say if each beats the first, and find the causes.

  autorel compare runs=[old.run,new.run] labels=graded.parquet output=ndcg

  runs=[A,B]             TREC runs, or tables with a score or rank column; the first is the baseline
  labels=FILE            a table or TREC qrels; the cascade labels any other pair whose text is known
  queries=FILE           and products=FILE give the text and other columns of ids
  human=FILE             people's labels for a random sample of queries, to correct the model's bias
  by=[category,locale]   columns to slice the change by
  k=10                   the cut-off; gains=[0,0.01,0.1,1] gives each grade's worth, worst first
  relevant=GRADE         the lowest grade that counts for precision and MRR
  depth=50               label this many results of each query; annotate=false labels none
  verbatim=true          do not guard cells of causes.csv that a spreadsheet would run""",
    "review": """\
Write a queue of pairs for people to grade, or take their grades back.

  autorel review input=graded.parquet output=queue.csv
  autorel review filled=queue.csv

  output=FILE            .csv or .xlsx, or .json for Label Studio; never overwritten
  pick=uncertain         the least confident pairs; random audits the accuracy; queries is for compare human=
  size=200               how many pairs; with pick=queries, how many queries (50)
  seed=0                 another seed draws another audit
  filled=FILE            the queue with its label column filled in, or Label Studio's JSON export, or [a list]
  rater=ann              whose grades those are; by default the file's name
  ignore=[Unsure]        labels to leave out""",
    "export": """\
Write labels in another tool's format, or as a ranker's training set.

  autorel export input=graded.parquet format=qrels output=labels.qrels

  format=NAME            qrels, quepid, opensearch, elasticsearch, pairs, triplets, lightgbm or xgboost
  min_confidence=0.8     leave out less confident grades
  gains=[0,1,2,3]        the number to write for each grade, worst first
  index=NAME             for elasticsearch, with field=title and k=10; check_index=false sends no script
  name=NAME              for opensearch; a list over nested_limit=10000 is split into files
  negatives=1            for triplets; relevant=GRADE draws the line, and runs=[A] says which are hard
  features=[bm25,price]  for lightgbm and xgboost, the columns to learn from""",
}
