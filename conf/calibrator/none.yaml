_target_: autorel.routing.calibrators.Uncalibrated
