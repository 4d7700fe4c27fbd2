"""What other launchers, trainers and collectors write. Pods never read these forms, so the chart lacks them."""
