"""Label completion: finding, naming and weighing the objects that the shots leave unlabelled."""
