"""Jobs across hosts: each host is a member, and one is also the lead."""
