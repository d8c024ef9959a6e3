.. Written by tests/benchmarks/run.py from results.json.

.. csv-table::
   :header-rows: 1
   :widths: 52 16 20 12

   "", "Pause for each save", "Work lost to a kill", "Time to resume"
   "**10 MB**", "", "", ""
   "Manager", "10.6 ms", "2.50 s", "39.7 ms"
   "extensions.snapshot", "1,130 ms", "56.5 s", "243 ms"
   "extensions.snapshot, uncompressed", "27.8 ms", "2.50 s", "43.5 ms"
   "**ResNet-50 with Adam**", "", "", ""
   "Manager", "274 ms", "76.8 s", "542 ms"
   "extensions.snapshot", "79,869 ms", "3,993 s", "4,877 ms"
   "extensions.snapshot, uncompressed", "1,044 ms", "76.8 s", "1,039 ms"
