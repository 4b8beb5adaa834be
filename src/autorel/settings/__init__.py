"""Each command's keys, with their types, defaults and meanings. The help and ``docs/keys.md`` are made from them."""
