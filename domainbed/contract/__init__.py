"""What every algorithm must do, as checks that `domainbed check_algorithm` runs on built-ins and plugins."""
