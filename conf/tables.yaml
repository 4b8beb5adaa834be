# The keys of every command that reads the user's tables.
workdir: runs/main
columns:
  query: query
  title: title
  label: label
  query_id: query_id
  product_id: product_id
grades: null
ignore: []
encoding: utf-8
