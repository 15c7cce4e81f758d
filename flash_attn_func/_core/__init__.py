"""The Functions, their rules and the operators: any pass, with every derivative."""
