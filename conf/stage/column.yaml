# A column of grades or scores that another model gave. judges=[NAME] makes one of these for each column.
_target_: autorel.stages.column.ColumnStage
name: judge  # The stage's name in the work directory.
column: null  # The column that holds the grades or scores; null takes the one called like the stage.
price: null  # Dollars for a million of its grades, which price.judges also sets.
