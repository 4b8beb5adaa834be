_target_: autorel.routing.calibrators.Platt
