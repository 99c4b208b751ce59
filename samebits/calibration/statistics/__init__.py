"""What calibration measures: the Hessians of each matrix's inputs and outputs."""
