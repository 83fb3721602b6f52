// View ids, which are hashes of their content, are unique.
CREATE CONSTRAINT gmv_view_id IF NOT EXISTS FOR (view:GmvView) REQUIRE view.id IS UNIQUE
