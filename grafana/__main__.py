from grafana.dashboard import PATH, render

PATH.write_text(render())
