name: wands
path: null  # A folder with the official files; null downloads them.
