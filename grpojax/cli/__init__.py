"""The grpojax command."""
