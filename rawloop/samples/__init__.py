"""Small data sets that the recipes train on when given none. All are generated here."""
