name: file
path: null  # The labelled files: one, a folder, a glob or a list.
