"""What every client is given. libpq's variables name its database.

A client stores row `n` with the id `n` and the category `n % 4`, creates its usual index, and
prints, as JSON, the ids of the ten rows of category 1 that are nearest to each query.
"""

import json
import sys

rows, queries = json.load(sys.stdin)
