_target_: autorel.routing.calibrators.Isotonic
