name: esci
path: null  # A folder with the official files; null downloads them.
locale: us  # The shop whose pairs to take: us, es, jp, or null for all.
