"""A sweep as one offline HTML page: evidence is gathered, summarised, drawn and filled into a template."""
