// Generation ids are unique.
CREATE CONSTRAINT gmv_model_id IF NOT EXISTS FOR (model:GmvModel) REQUIRE model.id IS UNIQUE
