"""What is said of an incident, a job and a report, as ready words. Terminal and HTML only draw them."""
