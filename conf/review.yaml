defaults:
  - tables
  - _self_

input: null  # What annotate wrote.
output: null  # The queue.
pick: uncertain  # Or random, or queries.
size: null  # Pairs, 200 by default; with pick=queries, queries, 50 by default.
seed: 0
filled: null  # A queue with people's grades, to take back.
rater: null  # Whose grades it holds; by default the file's name.
verbatim: false  # true leaves cells of a CSV or TSV queue that a spreadsheet would run.
