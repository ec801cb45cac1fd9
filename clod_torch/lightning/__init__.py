"""The PyTorch Lightning modules, data module and trainer set-up."""
