import io

statuses = []
(answer,) = app({"wsgi.input": io.BytesIO(b"Hello")}, lambda status, _headers: statuses.append(status))
assert statuses == ["200 OK"] and answer.startswith(b"Hello") and len(answer) > len(b"Hello"), answer
