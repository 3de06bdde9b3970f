# Copy to .github/workflows/, and put in your model, file and samples.
name: onnx
on: [push, pull_request]
jobs:
  verify:
    runs-on: ubuntu-latest
    env:
      ORT_DISABLE_TELEMETRY: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -r requirements.txt # has a line such as: stillgraph @ git+URL, with the URL that you cloned
      - run: >-
          stillgraph verify model.py:build model.onnx --weights model.safetensors --samples samples
          --require-coverage --junit report.xml --markdown report.md --html report.html
      - if: always()
        run: cat report.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: stillgraph-report
          path: report.*
