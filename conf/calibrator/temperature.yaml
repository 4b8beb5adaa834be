_target_: autorel.routing.calibrators.Temperature
