from nbhelpers.runtime.ownership import say as say
