"""From a results folder to statistics, tables, figures and one page."""
