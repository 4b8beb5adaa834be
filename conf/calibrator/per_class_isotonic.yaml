_target_: autorel.routing.calibrators.PerClassIsotonic
min_rows: 30  # A grade predicted less often takes the function fitted on all rows.
