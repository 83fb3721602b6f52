// Index names are unique.
CREATE CONSTRAINT gmv_index_name IF NOT EXISTS FOR (index:GmvIndex) REQUIRE index.name IS UNIQUE
