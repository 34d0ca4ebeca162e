"""The peers. Each does only the light job, on the activity topic alone."""
