"""The objects that users hold, and the driver loop that joins the layers below."""
